# Paths are relative to this directory.
model-path: target
speculative-draft-model: dflash-draft
speculative_algorithm: dflash
speculative-dflash-block-size: 4
speculative-adaptive: no
speculative-draft-override-args: {taps: [1, 2, 3]}
device: cpu
dtype: fp32
context-length: 256
max-total-tokens: 4Ki
cuda-graph-max-bs: 32
cpu-threads: 1
skip-server-warmup: true
revision:
attention-backend: fa3
json-model-override-args:
  rms_norm_eps: 1e-06
preferred-sampling-params: '{"temperature": 0}'
api-key: "0123"
