import shutil
import subprocess

import pytest

LATEX_DOCUMENT = r"""\documentclass{article}
\usepackage{booktabs}
\begin{document}\tiny\input{table}\end{document}
"""


@pytest.fixture
def compile_latex(tmp_path_factory):
    """A function that typesets a table, and returns the PDF's path."""

    def compile_latex(table):
        if not shutil.which("pdflatex"):
            pytest.skip("needs pdflatex")
        directory = tmp_path_factory.mktemp("latex")
        (directory / "table.tex").write_text(table)
        (directory / "paper.tex").write_text(LATEX_DOCUMENT)
        command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
        result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout
        return directory / "paper.pdf"

    return compile_latex
