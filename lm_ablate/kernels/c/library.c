/* What `native.py` compiles. It mirrors the structs, and vouches for every size. */

#include "vectors.h"

#include "elements.c"
#include "products.c"

#include "attention.c"

const int has_bf16 = HAS_BF16;

#ifdef __AMX_BF16__
const int has_amx = 1;
#else
const int has_amx = 0;
#endif

int is_wide_amd(int threads) {
#if LANES == 16
    return __builtin_cpu_is("amd") != 0;
#else
    return 0;
#endif
}
