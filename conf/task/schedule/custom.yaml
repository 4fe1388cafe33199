# An empty node for any scheduler: task/schedule=custom task.schedule._target_=CLASS +task.schedule.KEY=VALUE
_target_: ???
_partial_: true
