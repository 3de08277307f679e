"""The Python API: the job's stages as a step of a Ray Dataset.

intake (one actor: keys and saved answers) -> even blocks -> a pool of workers, each with an engine
"""
