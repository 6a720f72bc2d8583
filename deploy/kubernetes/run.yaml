# One run. A retry resumes from the releases already made.
apiVersion: batch/v1
kind: Job
metadata:
  name: dmc-run
spec:
  backoffLimit: 4
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000}
      containers:
        - name: coordinator
          image: dmc-dask
          imagePullPolicy: IfNotPresent
          args:
            - dmc
            - fit
            - --scheduler=tls://dmc-scheduler:8786
            - --site=north,south,east
            - -k
            - auto
            - -o
            - /work/first
            - --tls-ca-file=/tls/ca.pem
            - --tls-cert=/tls/cert.pem
            - --tls-key=/tls/key.pem
          env:
            - {name: DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION, value: "True"}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: work, mountPath: /work}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tls, secret: {secretName: dmc-tls-coordinator, defaultMode: 288}} # 0440
        - {name: work, persistentVolumeClaim: {claimName: dmc-runs}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: dmc-runs
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 1Gi}}
