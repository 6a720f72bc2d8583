# One site. For each further one: sed s/north/NAME/g site.yaml | kubectl apply -f -
# Its records are in the claim north-data, which you provide. Never scale a site beyond one replica.
apiVersion: kubernetes.dask.org/v1
kind: DaskWorkerGroup
metadata:
  name: dmc-north
spec:
  cluster: dmc
  worker:
    replicas: 1
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000}
      containers:
        - name: worker
          image: dmc-dask
          imagePullPolicy: IfNotPresent
          args:
            - dmc
            - worker
            - $(DASK_SCHEDULER_ADDRESS)
            - --site=north
            - --data=/data/north.csv
            - --home=/work/north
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
            - {name: data, mountPath: /data, readOnly: true}
            - {name: work, mountPath: /work}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tls, secret: {secretName: dmc-tls-north, defaultMode: 288}} # 0440
        - {name: data, persistentVolumeClaim: {claimName: north-data, readOnly: true}}
        - {name: work, persistentVolumeClaim: {claimName: north-home}}
        - {name: tmp, emptyDir: {}}
---
# The site's labels, and its log of releases.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: north-home
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 10Gi}}
