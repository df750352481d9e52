// The type is in cuda_runtime.h.
