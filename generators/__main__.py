from generators.files import iter_generated_files
from tests.sandbox.processes import REPOSITORY

for path, text in iter_generated_files():
    (REPOSITORY / path).parent.mkdir(parents=True, exist_ok=True)
    (REPOSITORY / path).write_text(text)
    print(path)
