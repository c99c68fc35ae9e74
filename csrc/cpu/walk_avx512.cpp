#include "cpu/walk_prelude.h"

#ifdef __x86_64__
#define XENT_ISA avx512
#define XENT_VECTOR_BYTES 64
XENT_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma")
#include "cpu/walk_body.h"
XENT_END_TARGET
#endif
