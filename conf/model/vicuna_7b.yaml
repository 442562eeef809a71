name: lmsys/vicuna-7b-v1.1
dtype: float16 # the checkpoint's, and that of the authors' inference
# The checkpoint has no template; this is the v1.1 conversation that it was trained on. Sentencepiece
# puts a space before the first word, which the tokenizer leaves out after the start token.
chat_template: >-
  {{ bos_token }} {% if messages[0].role != 'system' %}A chat between a curious user and an
  artificial intelligence assistant. The assistant gives helpful, detailed, and polite answers to
  the user's questions. {% endif %}{% for m in messages %}{% if m.role == 'system' %}{{ m.content }}
  {% elif m.role == 'user' %}USER: {{ m.content }} {% else %}ASSISTANT: {{ m.content }}{{ eos_token
  }}{% endif %}{% endfor %}ASSISTANT:
