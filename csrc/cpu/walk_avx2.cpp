#include "cpu/walk_prelude.h"

#ifdef __x86_64__
#define XENT_ISA avx2
#define XENT_VECTOR_BYTES 32
XENT_BEGIN_TARGET("avx2,fma,f16c")
#include "cpu/walk_body.h"
XENT_END_TARGET
#endif
