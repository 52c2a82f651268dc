"""The code that runs on the GPU. Importing any of these modules imports Triton."""
