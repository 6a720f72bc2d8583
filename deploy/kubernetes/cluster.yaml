# The scheduler and the compute workers, for the Dask operator. See docs/deployment.md.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: dmc
spec:
  scheduler:
    service: # without the dashboard, which has no login
      type: ClusterIP
      selector: {dask.org/cluster-name: dmc, dask.org/component: scheduler}
      ports:
        - {name: tcp-comm, protocol: TCP, port: 8786, targetPort: tcp-comm}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000}
      containers:
        - name: scheduler
          image: dmc-dask
          imagePullPolicy: IfNotPresent
          args:
            - dask
            - scheduler
            - --protocol=tls
            - --host=$(POD_IP)
            - --port=8786
            - --dashboard-address=127.0.0.1:8787
            - --tls-ca-file=/tls/ca.pem
            - --tls-cert=/tls/cert.pem
            - --tls-key=/tls/key.pem
          env:
            - {name: DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION, value: "True"}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          ports:
            - {name: tcp-comm, containerPort: 8786, protocol: TCP}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: work, mountPath: /work}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tls, secret: {secretName: dmc-tls-scheduler, defaultMode: 288}} # 0440
        - {name: work, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
  worker:
    replicas: 2
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000}
      containers:
        - name: worker
          image: dmc-dask
          imagePullPolicy: IfNotPresent
          args:
            - dask
            - worker
            - $(DASK_SCHEDULER_ADDRESS)
            - --protocol=tls
            - --name=$(DASK_WORKER_NAME)
            - --dashboard-address=127.0.0.1:0
            - --tls-ca-file=/tls/ca.pem
            - --tls-cert=/tls/cert.pem
            - --tls-key=/tls/key.pem
          env:
            - {name: DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION, value: "True"}
            - {name: DASK_SCHEDULER_ADDRESS, value: "tls://dmc-scheduler:8786"} # not the operator's tcp://
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: work, mountPath: /work}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tls, secret: {secretName: dmc-tls-compute, defaultMode: 288}} # 0440
        - {name: work, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
