// As much of CUDA's runtime and driver as torch's autograd engine asks about: one device, which is idle.
// tests/gpu/test_fake.py preloads this as libcuda.so.1, so that fake tensors can have a backward pass.
int cudaGetDeviceCount(int* count) { return *count = 1, 0; }
int cudaGetDevice(int* device) { return *device = 0, 0; }
int cudaSetDevice(int device) { return 0; }
int cudaGetLastError(void) { return 0; }
int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return *least = 0, *greatest = -1, 0; }
int cudaStreamIsCapturing(void* stream, int* status) { return *status = 0, 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) { return *flags = 0, *active = 1, 0; }
