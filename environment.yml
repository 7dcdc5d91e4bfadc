# conda env create -f environment.yml && conda activate factorbench
# The make targets then add the frameworks that they need to this environment.
name: factorbench
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.11
  - make
  - pip
  - pip:
      - --constraint constraints.txt
      - --editable .
