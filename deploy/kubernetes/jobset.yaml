# A job on four workers, in two Jobs of two pods. JobSet makes their Service.
#
#   muster certs certs
#   kubectl create secret generic muster-tls --from-file=certs/cluster
#   kubectl apply -f jobset.yaml

apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: muster-set
spec:
  replicatedJobs:
    - name: workers
      # This and MUSTER_JOBS must be equal.
      replicas: 2
      template:
        spec:
          completionMode: Indexed
          # These two and MUSTER_WORKERS must be equal.
          completions: 2
          parallelism: 2
          # A pod that came back alone would wait for peers that have ended.
          backoffLimit: 0
          template:
            spec:
              restartPolicy: Never
              automountServiceAccountToken: false
              securityContext:
                runAsNonRoot: true
                fsGroup: 10001
                seccompProfile: {type: RuntimeDefault}
              containers:
                - name: worker
                  # Put your own image and program here.
                  image: muster
                  imagePullPolicy: IfNotPresent
                  command: [muster, run, --, muster-demo]
                  env:
                    - {name: MUSTER_JOBS, value: "2"}
                    - {name: MUSTER_WORKERS, value: "2"}
                    - {name: MUSTER_TLS_DIR, value: /etc/muster/tls}
                  volumeMounts:
                    - {name: tls, mountPath: /etc/muster/tls, readOnly: true}
                  securityContext:
                    allowPrivilegeEscalation: false
                    readOnlyRootFilesystem: true
                    capabilities: {drop: [ALL]}
              volumes:
                - name: tls
                  secret: {secretName: muster-tls, defaultMode: 288} # 0440
