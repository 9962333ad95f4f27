"""`specdec package`: write a folder that deploys a bundle on Triton, in a container or on Kubernetes."""
