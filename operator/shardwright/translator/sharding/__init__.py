"""The weights, KV cache and recurrent state that vLLM places on one rank."""
