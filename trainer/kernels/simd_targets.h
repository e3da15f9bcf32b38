#pragma once

// Include this before any Highway header. The passes are bound by memory, so one target for each vector width is
// enough, and every other would cost compile time. Scalable vectors are left out because they have no operators.
#define HWY_DISABLED_TARGETS \
  (~(HWY_AVX3 | HWY_AVX2 | HWY_SSE2 | HWY_NEON_WITHOUT_AES | HWY_PPC8 | HWY_EMU128 | HWY_SCALAR))
