# The simulated user is a stand-in that sends its goal sentence by sentence.
# It is not a language model.
llm_pool:
  models:
    stand-in-user: {provider: hosted_vllm, api_base: "$url"}
judge_panel:
  judges: [stand-in-user]
eval_pipeline:
  prices:
    stand-in-user: {input: 0, output: 0}
