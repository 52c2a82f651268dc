"""The folder ``DCNv2``, which a project expects its user to have cloned into its package."""
