# The deployments that `rlhf serve` serves, for a work pool. In this folder:
#   prefect work-pool create rlhf --type process && prefect deploy --all && prefect worker start --pool rlhf
# The worker needs this package, and this folder under the same path.
name: rlhf

build:
  - prefect.deployments.steps.run_shell_script:
      id: workspace
      script: pwd
      stream_output: false

pull:
  - prefect.deployments.steps.set_working_directory:
      directory: "{{ workspace.stdout }}"

# There is no concurrency limit, because its lease is lost when the server restarts, and Prefect would then cancel
# the training. The flows lock the workspace themselves.
deployments:
  - name: default
    entrypoint: rlhf_flows.pipeline.pipeline
    parameters: {workspace: "{{ workspace.stdout }}"}
    work_pool: {name: rlhf}

  - name: default
    entrypoint: rlhf_flows.rounds.dpo_round
    parameters: {workspace: "{{ workspace.stdout }}"}
    work_pool: {name: rlhf}
    # schedules: [{cron: "0 2 * * *"}]

  - name: default
    entrypoint: rlhf_flows.sweeps.sweep
    parameters: {workspace: "{{ workspace.stdout }}"}
    work_pool: {name: rlhf}
