# Groups of three workers, each a cluster of its own. LeaderWorkerSet makes their
# Service, and starts a group again whenever its program ends.
#
#   muster certs certs
#   kubectl create secret generic muster-tls --from-file=certs/cluster
#   kubectl apply -f leaderworkerset.yaml

apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: muster-group
spec:
  replicas: 1
  leaderWorkerTemplate:
    size: 3
    restartPolicy: RecreateGroupOnPodRestart
    workerTemplate:
      spec:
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
