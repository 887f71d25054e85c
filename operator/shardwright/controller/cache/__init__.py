"""The operator's cache of the cluster: each watched object, reduced to the fields in use and indexed."""
