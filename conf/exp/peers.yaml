# @package _global_
experiment:
  _target_: lpp.experiments.peers.comparison.Peers
  repeats: 3
  only: null # such as [llama_cpp]; lpp always runs
  prompt_tokens: null
  answer_tokens: null
  avx2: false
  cpu:
    lpp: [{}]
    continuous: [{ policy: continuous }]
    generate: [{ batch_size: 16 }, { batch_size: 32 }]
    transformers_continuous:
      - { max_batch_tokens: 256, max_requests_per_batch: 16 }
      - { max_batch_tokens: 512, max_requests_per_batch: 32 }
    llama_cpp:
      - { sequences: 32 }
      - { sequences: 128, unified_kv: true }
      - { sequences: 128, unified_kv: true, weights: F16 }
    openvino:
      - { step_tokens: 256 }
      - { step_tokens: 1024 }
      - { step_tokens: 256, prefix_caching: false }
      - { step_tokens: 256, kv: u8 } # its default, though that is not 16 bits
    vllm: [{}]
  cpu_8bit: # with model.quantization=8bit
    lpp: [{}]
    llama_cpp: [{ sequences: 32 }, { sequences: 128, unified_kv: true }]
    openvino:
      - { step_tokens: 256 }
      - { step_tokens: 256, kv: u8 }
      - { step_tokens: 256, compute: f32 }
  cuda:
    lpp: [{}]
    continuous: [{ policy: continuous }]
    generate: [{ batch_size: 16 }, { batch_size: 64 }, { batch_size: 128 }]
    transformers_continuous:
      - {}
      - { max_batch_tokens: 1024, max_requests_per_batch: 128 }
      - { max_batch_tokens: 8192, max_requests_per_batch: 512 }
    llama_cpp: [{ sequences: 64 }, { sequences: 128 }]
    vllm: [{ max_num_seqs: 256 }, { max_num_seqs: 1024 }]
