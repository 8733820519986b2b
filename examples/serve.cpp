// Serves the package that package.py builds, with libtorch alone. docs/deployment.md has the compiler's command.
//
//   echo "3 7 7 1 4 ; 0 2 3 4 5" | ./serve DIRECTORY
//
// Each line of input is a batch: its ids, a semicolon, and its offsets. Each gets a line of scores, or of its error.
// Several threads share the one package.

#include <ATen/ops/from_file.h>
#include <ATen/ops/tensor.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <fstream>
#include <iostream>
#include <sstream>
#include <thread>

namespace {

constexpr size_t THREADS = 4;

std::vector<int64_t> read_integers(const std::string& text) {
  std::istringstream stream(text);
  std::vector<int64_t> integers;
  for (std::string word; stream >> word;) {
    size_t used = 0;
    if (word.find_first_of("0123456789") < 2) integers.push_back(std::stoll(word, &used));
    if (used != word.size()) throw std::runtime_error("'" + word + "' is not an integer.");
  }
  return integers;
}

// Maps the files into memory, so a row is read from disk when it is first looked up, and processes share it.
std::unordered_map<std::string, at::Tensor> map_weights(const std::string& directory) {
  std::ifstream manifest(directory + "/weights.txt");
  if (!manifest) throw std::runtime_error("There is no weights.txt in " + directory + ". Run package.py first.");
  std::unordered_map<std::string, at::Tensor> weights;
  for (std::string name, sizes; manifest >> name && std::getline(manifest, sizes);) {
    const std::vector<int64_t> shape = read_integers(sizes);
    weights[name] = at::from_file(directory + "/" + name, /*shared=*/false, c10::multiply_integers(shape), at::kFloat).view(shape);
  }
  return weights;
}

std::string answer(torch::inductor::AOTIModelPackageLoader& package, const std::string& line) try {
  const size_t split = line.find(';');
  if (split == std::string::npos) throw std::runtime_error("A batch is its ids, a semicolon, and its offsets.");
  const at::Tensor indices = at::tensor(read_integers(line.substr(0, split)), at::kLong);
  const at::Tensor offsets = at::tensor(read_integers(line.substr(split + 1)), at::kLong);
  const at::Tensor scores = package.run({indices, offsets})[0];
  std::ostringstream text;
  for (int64_t b = 0; b < scores.size(0); ++b) text << (b ? " " : "") << scores[b].item<float>();
  return text.str();
} catch (const std::exception& error) {  // a bad batch leaves the package as it was
  const std::string message = error.what();
  return "error: " + message.substr(0, message.find('\n'));
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw std::runtime_error("Usage: serve DIRECTORY < batches");
  const std::string directory = argv[1];
  auto weights = map_weights(directory);
  torch::inductor::AOTIModelPackageLoader package(directory + "/model.pt2", "model", /*run_single_threaded=*/false, /*num_runners=*/THREADS);
  package.load_constants(weights, /*use_inactive=*/false, /*check_full_update=*/true, /*user_managed=*/true);

  std::vector<std::string> lines;
  for (std::string line; std::getline(std::cin, line);) lines.push_back(line);
  std::vector<std::thread> threads;
  for (size_t first = 0; first < THREADS; ++first) {
    threads.emplace_back([&, first] {
      for (size_t i = first; i < lines.size(); i += THREADS) lines[i] = answer(package, lines[i]);
    });
  }
  for (std::thread& thread : threads) thread.join();
  for (const std::string& line : lines) std::cout << line << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
