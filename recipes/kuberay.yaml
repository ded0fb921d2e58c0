# A Ray cluster on Kubernetes, whose head pod runs a command of `rlhf`. It needs KubeRay 1.6 or later.
# Fill in YOUR_IMAGE and YOUR_BUCKET, and then:
#
#   kubectl apply -f kuberay.yaml
#
# The image needs bash, git and `pip install '.[vllm,kuberay]'`. Without the second extra, Ray does not answer
# KubeRay's probes. docs/clusters.md explains the rest, and says what has run.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: rlhf
  annotations:
    # KubeRay then runs the commands below, and passes them its own `ray start` in KUBERAY_GEN_RAY_START_CMD.
    ray.io/overwrite-container-cmd: "true"
spec:
  rayVersion: "2.61.0"  # the version in the image
  authOptions:
    mode: token  # KubeRay keeps a random token in a Secret, and gives it to every pod
  headGroupSpec:
    rayStartParams: {num-cpus: "0", num-gpus: "0"}  # so that no worker is placed beside the driver
    template:
      spec:
        terminationGracePeriodSeconds: 360  # stop_grace_seconds, and a minute more
        containers:
          - name: head
            image: YOUR_IMAGE
            workingDir: /workspace
            args: [run, --set, ray_address=auto, --set, "store=s3://YOUR_BUCKET/store"]  # the arguments of `rlhf`
            # Kubernetes sends SIGTERM only to this script. It passes that on, and keeps Ray until the step is saved.
            command:
              - bash
              - -c
              - |
                trap exit TERM
                ulimit -n 65536
                eval "python -m rlhf_core.cluster.launch shielded $KUBERAY_GEN_RAY_START_CMD &"
                until python -m rlhf_core.cluster.launch joined "$RAY_ADDRESS" "$NODES" 2>/dev/null; do sleep 5; done

                rlhf "$@" &
                driver=$!
                trap 'kill -TERM $driver; wait $driver; exit' TERM
                wait $driver
                echo "rlhf has ended with status $?."

                # The pod stays, because Kubernetes would start an ended one again and again.
                trap exit TERM
                wait
              - head
            env:
              - {name: NODES, value: "5"}  # the replicas below, and the head
              - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
            envFrom: [{secretRef: {name: s3-credentials}}]
            resources: {limits: {cpu: 8, memory: 32Gi}}
            volumeMounts: [{name: workspace, mountPath: /workspace}]
        volumes: [{name: workspace, persistentVolumeClaim: {claimName: rlhf-workspace}}]
  workerGroupSpecs:
    - groupName: gpus
      replicas: 4
      minReplicas: 4
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          terminationGracePeriodSeconds: 360
          containers:
            - name: worker
              image: YOUR_IMAGE
              # On SIGTERM this script tells the workers, which ask the driver for a save. Ray lives on for that save.
              command:
                - bash
                - -c
                - |
                  ulimit -n 65536
                  eval "python -m rlhf_core.cluster.launch shielded $KUBERAY_GEN_RAY_START_CMD &"
                  ray=$!
                  trap 'python -m rlhf_core.cluster.launch notify $ray' TERM
                  while kill -0 $ray 2>/dev/null; do wait $ray; done
                  wait $ray
              env:
                - {name: RLHF_SCRATCH, value: /scratch}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              envFrom: [{secretRef: {name: s3-credentials}}]
              resources: {limits: {nvidia.com/gpu: 8, memory: 1000Gi}}
              volumeMounts: [{name: scratch, mountPath: /scratch}]
          volumes: [{name: scratch, emptyDir: {}}]
