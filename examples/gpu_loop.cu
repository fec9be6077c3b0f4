// Stands for the rest of a model: picks a row's next token and embeds it. A block takes a row.
#include <cuda_bf16.h>

__global__ void sample(__nv_bfloat16* x, int* text, bool* stop, const __nv_bfloat16* logits,
                       const __nv_bfloat16* embeddings, const int* lengths) {
  const int row = blockIdx.x, length = lengths[row];
  logits += row * LOGITS_STRIDE;
  int best = 0;
  for (int i = 1; i < VOCABULARY; ++i) {
    if (float(logits[i]) > float(logits[best])) best = i;
  }
  const int token = (best + length) % VOCABULARY;
  for (int i = threadIdx.x; i < WIDTH; i += blockDim.x) {
    x[row * WIDTH + i] = embeddings[token * WIDTH + i];
  }
  if (threadIdx.x == 0) {
    text[row * MAX_LENGTH + length - 1] = token;
    if (token == END) *stop = true;
  }
}
