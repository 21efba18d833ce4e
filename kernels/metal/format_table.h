// Every weight format, stated once. The CPU kernels include this file, Metal's are compiled with it in front, and Python
// parses it. It is in this folder because every wheel ships the folder as text. docs/extending.md says how to add a line.
//
// A format's number is its position here, and is stored nowhere. Its name is stored in packs, and so never changes.
// A row is a whole number of blocks, each of so many weights and bytes. Scales in a part of their own are not counted.
//
//   FORMAT(name, what the kernels multiply, weights, bytes), with 0 bytes where the bit width decides
//   GGUF(name, ggml's name for the type, weights, bytes), for a block type with integer codes
#define FIREWING_FORMATS(FORMAT, GGUF)         \
  FORMAT(f32, floats, 1, 4)                    \
  FORMAT(bf16, floats, 1, 2)                   \
  FORMAT(f16, floats, 1, 2)                    \
  FORMAT(lossless, floats, 64, 96)             \
  FORMAT(affine, integers, 32, 0)              \
  FORMAT(fp8, floats, 1, 1)                    \
  FORMAT(trellis, integers, 64, 0)             \
  FORMAT(mxfp4, integers, 32, 16)              \
  FORMAT(mxfp4_interleaved, integers, 32, 16)  \
  FORMAT(mxfp8, floats, 32, 32)                \
  FORMAT(nvfp4, integers, 32, 16)              \
  GGUF(mxfp4_gguf, MXFP4, 32, 17)              \
  GGUF(q8_0, Q8_0, 32, 34)                     \
  GGUF(q4_0, Q4_0, 32, 18)                     \
  GGUF(q4_1, Q4_1, 32, 20)                     \
  GGUF(q5_0, Q5_0, 32, 22)                     \
  GGUF(q5_1, Q5_1, 32, 24)                     \
  GGUF(q2_k, Q2_K, 256, 84)                    \
  GGUF(q3_k, Q3_K, 256, 110)                   \
  GGUF(q4_k, Q4_K, 256, 144)                   \
  GGUF(q5_k, Q5_K, 256, 176)                   \
  GGUF(q6_k, Q6_K, 256, 210)                   \
  GGUF(iq1_s, IQ1_S, 256, 50)                  \
  GGUF(iq1_m, IQ1_M, 256, 56)                  \
  GGUF(iq2_xxs, IQ2_XXS, 256, 66)              \
  GGUF(iq2_xs, IQ2_XS, 256, 74)                \
  GGUF(iq2_s, IQ2_S, 256, 82)                  \
  GGUF(iq3_xxs, IQ3_XXS, 256, 98)              \
  GGUF(iq3_s, IQ3_S, 256, 110)                 \
  GGUF(iq4_nl, IQ4_NL, 32, 18)                 \
  GGUF(iq4_xs, IQ4_XS, 256, 136)
