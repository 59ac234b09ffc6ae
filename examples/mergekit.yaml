base: Qwen/Qwen2.5-1.5B-Instruct
experts:
  sql: ./sql
  support: ./support
method:
  name: ties
  weights: {sql: 0.6, support: 0.4}
  density: 0.5
  combine: mean                # mergekit's `normalize: true`
  tensors: all                 # embeddings and norms too
export: {dtype: bfloat16}
