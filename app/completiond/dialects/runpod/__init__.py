"""RunPod's serverless job API, as its vLLM worker answers it."""
