"""Compare the stages' speed with TRL's. `make bench` runs this, and docs/speed.md has the results.

The method:

- The model is SmolLM2-135M-Instruct, and a step has 16 rows or episodes. The first step warms up, and the next two
  are timed. Start-up and saving are left out.
- The two sides take turns. By default, a figure is the median of three repeats.
- Tokens are those of each prompt and answer as TRL sees them, without padding.
- PPO and GRPO make one update in each step. They use the built-in sampler, prompts of up to 128 tokens, and 64 new
  tokens. GRPO takes 8 samples of each prompt. DPO's time includes its reference pass.
- Our micro-batch is on `auto`. PPO's has 3,072 tokens, which holds a whole step.
- TRL has no gradient checkpointing. It gets our allocator settings, fused AdamW, and each step's rows sorted by length.
- A search times one step of TRL for each size of micro-batch. On bf16 hardware it also tries each precision and
  padding. The three best choices then run the whole job, and the fastest counts.
- Memory is the training process's peak resident size. TRL's is measured with fp32 master weights, which ours always
  has. TRL's DPO process also holds the reference model, which for us is another worker and is not counted.
- The bound is the speed at which the job's matrix products would run alone, at the rate that the same run measures.
- If a virtual machine's host takes over 5% of the processor time, the measurement is made again, up to `--attempts`
  times. The least disturbed attempt counts.

`PAIRS` is a file or a folder, and without it the pairs are generated. `--keep` stores each measurement, so that a
stopped run can continue. TRL and vLLM are installed in virtual environments of their own.
"""
