// 16-byte vectors: SSE2 on x86-64, NEON on Arm.
#include "cpu/walk_prelude.h"

#define XENT_ISA portable
#define XENT_VECTOR_BYTES 16
#include "cpu/walk_body.h"
