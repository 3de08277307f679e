"""The plan, the chunks and the markers: what lets a job resume and publish each row once."""
