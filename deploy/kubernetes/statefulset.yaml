# Three workers that stay, for one job after another.
#
#   muster certs certs
#   kubectl create secret generic muster-tls --from-file=certs/cluster
#   kubectl apply -f statefulset.yaml
#   kubectl exec muster-0 -- muster status
#   for i in 0 1 2; do kubectl exec muster-$i -c replica -- muster-demo & done

apiVersion: v1
kind: Service
metadata:
  name: muster
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: muster}
  ports:
    - {name: muster, port: 7070}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: muster
spec:
  serviceName: muster
  # This and MUSTER_WORKERS must be equal.
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: muster}
  template:
    metadata:
      labels: {app: muster}
    spec:
      # Or a Service named muster would set MUSTER_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: musterd
          image: muster
          imagePullPolicy: IfNotPresent
          command: [musterd]
          env:
            - {name: MUSTER_WORKERS, value: "3"}
            - {name: MUSTER_SERVICE, value: muster}
            - {name: MUSTER_TLS_DIR, value: /etc/muster/tls}
          ports:
            - {name: muster, containerPort: 7070}
          volumeMounts:
            - {name: tls, mountPath: /etc/muster/tls, readOnly: true}
          # Kubernetes' own gRPC probe can show no certificate.
          readinessProbe: &probe
            exec:
              command: [muster, status, --local]
            timeoutSeconds: 5
          livenessProbe: *probe
          securityContext: &limits
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
        # Put your own image and program here, to run as the same user.
        - name: replica
          image: muster
          imagePullPolicy: IfNotPresent
          command: [sleep, infinity]
          env:
            - {name: MUSTER_ADDRESS, value: "localhost:7070"}
            - {name: MUSTER_TLS_DIR, value: /etc/muster/tls}
          volumeMounts:
            - {name: tls, mountPath: /etc/muster/tls, readOnly: true}
          securityContext: *limits
      volumes:
        - name: tls
          secret: {secretName: muster-tls, defaultMode: 288} # 0440
