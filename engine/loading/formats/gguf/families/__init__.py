"""Each architecture of llama.cpp, described as one of the built-in families."""
