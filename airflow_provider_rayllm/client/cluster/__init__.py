"""The client's side of a job: the Ray Jobs API, the embedded Ray, and when to submit, wait or give up."""
