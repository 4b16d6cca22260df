# The judges are stand-ins that count shared words. They are not language models.
llm_pool:
  models:
    stand-in-words: {provider: hosted_vllm, api_base: "$url"}
    stand-in-pairs: {provider: hosted_vllm, api_base: "$url"}
judge_panel:
  judges: [stand-in-words, stand-in-pairs]
  aggregation_strategy: average
metrics_metadata:
  turn_level:
    "custom:answer_correctness": {threshold: 0.5, default: true}
eval_pipeline:
  prices:  # made up, in dollars per million tokens
    faq-search: {input: 1, output: 5}
    stand-in-words: {input: 0, output: 0}
    stand-in-pairs: {input: 0, output: 0}
