from .report import write_report as write_report
from .runner.running import run_one as run_one
from .runner.running import run_study as run_study
from .runner.study_results import open_study as open_study
from .study.loading import load_study as load_study
from .study.settings import Study as Study
