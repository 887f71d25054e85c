# An inspector pod's report as release 0.3.0 encoded it, and the model metadata that it holds.
parts:
- e3de2161 1 06mD$6yqc}i8-Y)^o?Ws{ZQr>N~7l_l5Qm%^7s`|P&oyipG0(!!qTA3wUFcMCT1N%bO&_nMTie@A?4ocb^&I;7V9y$eCu45Z(Mt*Wsti<^_ncA5_%=NKU^>mBW_Lo(-q+dv$hn;=zevySyMSa*W+x8jt=zf5OL<Aw%e9mL|e2;@P@hIL;!YI)z)aAFCgfrQ%qbu7o%7?6Mk%yOmPx*^0Y&AR8tOP%%uXedVP5hgApN2t-YMmW1ba53MeF+DCtd5wd)?pKTj2p3Y)?n`9bS_4I1ZyXKvLg>2&g!qKnte-}N)p!Hhm;=)Pe!XBrsX<M}L}U856M?;+Qq=5#zdG|%R>oXerf%&&BqP0AX{<!aDShNW%AM#k3|dVV5#EAElp%Kvsd!~g
decoded:
  name: model
  config:
    architectures:
    - Qwen3Model
    model_type: qwen3
    hidden_size: 64
    intermediate_size: 128
    num_hidden_layers: 1
    num_attention_heads: 4
    num_key_value_heads: 2
    vocab_size: 100
    max_position_embeddings: 512
    torch_dtype: bfloat16
    quantization_config:
      quant_method: fp8
  quantizationConfig:
    quantization:
      quant_algo: FP8
  modules:
    model.embed_tokens:
    - 6400
    - 0
    model.layers.0.mlp.up_proj:
    - 0
    - 8192
  revision: '0000000000000000000000000000000000000000'
  embedder:
  - 256
  - true
