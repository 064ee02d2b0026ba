# See docs/guides/kubernetes.md. The secret is left out, so that no key is ever committed.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - statefulset.yaml
  - service.yaml
images:
  - name: completiond
    newName: registry.example.com/completiond # Where you pushed docker/gpu.Dockerfile's image.
    newTag: latest
