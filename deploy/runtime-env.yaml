# For `ray job submit --runtime-env`, from the job file's folder. Ray logs all of this, so it must
# hold no secret.
working_dir: .
excludes: [/run, optimizer.pt]
