# A job on three workers, whose daemons end with it.
#
#   muster certs certs
#   kubectl create secret generic muster-tls --from-file=certs/cluster
#   kubectl apply -f job.yaml

apiVersion: v1
kind: Service
metadata:
  name: muster-demo
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: muster-demo}
  ports:
    - {name: muster, port: 7070}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: muster-demo
spec:
  completionMode: Indexed
  # These two and MUSTER_WORKERS must be equal.
  completions: 3
  parallelism: 3
  # A pod that came back alone would wait for peers that have ended.
  backoffLimit: 0
  template:
    metadata:
      labels: {app: muster-demo}
    spec:
      subdomain: muster-demo
      restartPolicy: Never
      # Or a Service named muster would set MUSTER_PORT to a URL.
      enableServiceLinks: false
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
          command: [muster, run, --devices, "2", --, muster-demo]
          env:
            - {name: MUSTER_WORKERS, value: "3"}
            - {name: MUSTER_SERVICE, value: muster-demo}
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
