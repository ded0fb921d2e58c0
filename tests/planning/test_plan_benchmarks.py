from plan_kit import ahead, settings_for

from rlhf_core.planner.workload import measure_workload


def test_the_models_that_answer_benchmarks_are_planned_for_their_length(tmp_path):
    def lengths(changes):
        settings = settings_for(tmp_path, "135m", {"data.max_length": 256, "rollout.max_new_tokens": 16}, changes)
        uses = ahead(tmp_path, settings, "evaluate_dpo").under(settings.params)
        workload = measure_workload(tmp_path, settings.params, uses, "bf16")
        return workload.sampler.max_length, {model.name: model.reads.longest_sequence for model in workload.models}

    sampler_length, without = lengths({"evaluate.benchmark_length": 3000})
    assert sampler_length == 272
    longer = {"sampler": 3000, "policy": 3000, "reference": 3000, "reward": without["reward"]}
    assert lengths({"evaluate.benchmark_length": 3000, "evaluate.benchmarks": ["mmlu"]}) == (3000, longer)
