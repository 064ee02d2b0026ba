apiVersion: v1
kind: Service
metadata:
  name: completiond
spec:
  selector:
    app.kubernetes.io/name: completiond
  ports:
    - name: http
      port: 8000
      targetPort: http
