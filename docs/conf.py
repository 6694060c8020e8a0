"""Sphinx settings. The build needs no network unless G2G_INTERSPHINX is set."""

import os
import runpy
from pathlib import Path

from sphinx.application import Sphinx

import torch_geometric_g2g

project = 'torch_geometric_g2g'
copyright = '2027, the torch_geometric_g2g authors'
release = torch_geometric_g2g.__version__

extensions = [
    'sphinx.ext.autodoc',
    'sphinx.ext.doctest',
    'sphinx.ext.intersphinx',
    'sphinx.ext.napoleon',
    'sphinx.ext.viewcode',
]
exclude_patterns = ['_build']
html_theme = 'sphinx_rtd_theme'
html_static_path = ['_static']
html_css_files = ['tables.css']
autodoc_member_order = 'bysource'
autodoc_typehints = 'none'

intersphinx_mapping = {}
if os.environ.get('G2G_INTERSPHINX'):
    intersphinx_mapping = {
        'python': ('https://docs.python.org/3', None),
        'torch': ('https://docs.pytorch.org/docs/stable', None),
        'torch_geometric': ('https://pytorch-geometric.readthedocs.io/en/latest', None),
    }

doctest_global_setup = """
import os, tempfile
import torch
from torch_geometric.data import Data
from torch_geometric.nn import GCN
from torch_geometric_g2g import *
from torch_geometric_g2g.datasets import noisy_communities

os.environ['MPLBACKEND'] = 'agg'
torch.manual_seed(0)
data = noisy_communities(200)
home, scratch = os.getcwd(), tempfile.TemporaryDirectory()
os.chdir(scratch.name)
"""
doctest_global_cleanup = 'os.chdir(home); scratch.cleanup()'


def list_models(app: Sphinx, page: str, source: list[str]) -> None:
    """Fills the table of supported layers from the list that the tests run."""
    if page != 'models':
        return
    variants: dict[str, list[str]] = {}
    helpers = Path(__file__).parent.parent / 'tests' / 'models.py'
    for name in runpy.run_path(str(helpers))['MODELS']:
        family, _, variant = name.partition(': ')
        variants.setdefault(family, []).extend([variant] if variant else [])
    rows = (f'"{family}", "{", ".join(names)}"' for family, names in variants.items())
    source[0] = source[0].replace('TESTED_MODELS', '\n   '.join(rows))


def setup(app: Sphinx) -> None:
    app.connect('source-read', list_models)
