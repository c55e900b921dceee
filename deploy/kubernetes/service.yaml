# Headless: a feed lists the replicas, as actfeed-0.actfeed:7440 and so on, and picks one by its
# rank, so that each replica reads and caches its own lanes. A bulk connection goes to the same
# name, and so to the same pod, which one cluster IP for all the pods would not ensure.
apiVersion: v1
kind: Service
metadata:
  name: actfeed
spec:
  clusterIP: None
  ports:
    - {name: grpc, port: 7440, targetPort: grpc}
    - {name: metrics, port: 7441, targetPort: metrics}
