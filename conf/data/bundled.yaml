# 1,024 model-written prompts that ship with lpp.
name: bundled
