# A search on KubeRay, with spot GPU workers that scale from none. It has not been run in a cloud.
# Replace REGISTRY, BUCKET and the node labels, and see docs/clusters.md for the objects it reads.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raymerge
spec:
  entrypoint: >-
    raymerge search /job/job.yaml --out s3://BUCKET/run
    --set resources.workers=16 --set resources.gpus=1 --set resources.gpu_hours=40
  # Each retry is a new cluster, on which the same command goes on.
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  # KubeRay's own would name the head's image without the secret that pulls it.
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      imagePullSecrets: [{name: raymerge-registry}]
      containers:
        - {name: submitter, image: REGISTRY/raymerge}
  rayClusterSpec:
    rayVersion: "2.61.0"
    # KubeRay makes the token, and keeps it in a Secret.
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 180
    headGroupSpec:
      # The dashboard is reached by `kubectl port-forward` alone.
      serviceType: ClusterIP
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          restartPolicy: Never
          imagePullSecrets: [{name: raymerge-registry}]
          containers:
            - name: head
              image: REGISTRY/raymerge
              # As variables of the pod. Ray would write those of a runtime environment to its logs.
              envFrom:
                - secretRef: {name: raymerge-credentials}
              resources:
                requests: {cpu: 8, memory: 32Gi, ephemeral-storage: 300Gi}
                limits: {memory: 32Gi}
              volumeMounts:
                - {name: job, mountPath: /job}
          volumes:
            - name: job
              configMap: {name: raymerge-job}
    workerGroupSpecs:
      - groupName: spot-gpus
        replicas: 0
        minReplicas: 0
        maxReplicas: 16
        rayStartParams:
          # It must hold the layers that `raymerge check` counts.
          object-store-memory: "100000000000"
        template:
          spec:
            restartPolicy: Never
            imagePullSecrets: [{name: raymerge-registry}]
            # On EKS, eks.amazonaws.com/capacityType: SPOT.
            nodeSelector:
              cloud.google.com/gke-spot: "true"
              cloud.google.com/gke-accelerator: nvidia-h100-80gb
              cloud.google.com/gke-gpu-driver-version: latest
            tolerations:
              - {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: REGISTRY/raymerge
                envFrom:
                  - secretRef: {name: raymerge-credentials}
                resources:
                  requests: {cpu: 8, memory: 210Gi, ephemeral-storage: 300Gi}
                  limits: {cpu: 8, memory: 210Gi, nvidia.com/gpu: 1}
