"""AMX without the processor: the real instructions' encodings, and the emulation's faults."""

import platform
import shutil
import subprocess

import pytest

from tests.builds.remote import BUILD, HERE, SOURCES
from tests.ops.conftest import SETS

FLAGS = [*BUILD["default_compiler"](), *BUILD["FLAGS"], *BUILD["SETS"]["amx"][0], f"-I{SOURCES}", "-O1"]
START = '#include <stdio.h>\n#include "matmul/matmul.h"\nusing namespace aelfast;\n'


def compiled(folder, text, *flags):
    (folder / "probe.cpp").write_text(START + text)
    subprocess.run([*FLAGS, *flags, folder / "probe.cpp", "-o", folder / "probe"], check=True)
    return folder / "probe"


def test_the_inline_assembly_has_intels_encodings(tmp_path):
    if (
        platform.machine() != "x86_64"
        or not shutil.which(FLAGS[0])
        or not BUILD["accepts"](FLAGS[:1], *BUILD["SETS"]["amx"], tmp_path)
    ):
        pytest.skip("the compiler has no AMX")
    text = """void probe(float* rdi, Index rsi) {
      tile_configure(rdi), tile_zero<1>(), tile_load<4>(rdi, rsi), tile_dot<1, 4, 7>();
      tile_store<1>(rdi, rsi), tile_release();
    }"""
    # Worked out from the manual. The third byte holds the prefix and the inverted vvvv, the fifth is ModRM.
    encodings = [
        "c4 e2 78 49 07",  # ldtilecfg [rdi]
        "c4 e2 7b 49 c8",  # tilezero tmm1
        "c4 e2 7b 4b 24 37",  # tileloadd tmm4, [rdi + rsi]: the base is the address, the index the stride
        "c4 e2 42 5c cc",  # tdpbf16ps tmm1, tmm4, tmm7: reg is the sum, r/m the left tile, vvvv the right
        "c4 e2 7a 4b 0c 37",  # tilestored [rdi + rsi], tmm1
        "c4 e2 78 49 c0",  # tilerelease
    ]
    assert bytes.fromhex(" ".join(encodings)) in compiled(tmp_path, text, "-c").read_bytes()


FAULTS = {
    "tile_zero<0>();": "not configured",
    "{ TileSession session; } tile_zero<0>();": "not configured",
    "config[0] = 2; tile_configure(config);": "palette",
    "config[40] = 1; tile_configure(config);": "reserved",
    "config[48] = 17; tile_configure(config);": "too large",
    "config[48] = 0; tile_configure(config);": "not both",
    "config[48] = config[16] = 0; tile_configure(config); tile_zero<0>();": "no such tile",
    "tile_configure(config); tile_dot<0, 4, 4>();": "twice",
    "config[48 + 6] = 8; tile_configure(config); tile_dot<0, 4, 6>();": "shapes",
}


def test_the_emulation_faults_where_the_processor_would(tmp_path):
    if "avx512_bf16" not in SETS:
        pytest.skip("the emulation needs AVX-512 with bfloat16")
    cases = "".join(f"case {number}: {code} break;\n" for number, code in enumerate(FAULTS))
    text = f"""int main(int, char** arguments) {{
      uint8_t config[64] = {{1}};
      for (int t = 0; t < 8; ++t) config[16 + 2 * t] = 64, config[48 + t] = 16;
      switch (atoi(arguments[1])) {{ {cases} }}
    }}"""
    program = compiled(tmp_path, text, f'-DAELFAST_TILE_INSTRUCTIONS="{HERE / "tiles.h"}"')
    for number, message in enumerate(FAULTS.values()):
        done = subprocess.run([program, str(number)], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode != 0 and message in done.stderr
