"""`specdec package`: a folder from which a bundle is deployed on Triton, in a container or on Kubernetes."""
