"""`raymerge doctor`: a check of this machine that needs no network, no Ray and no vLLM."""
