// Continues a text with the likeliest tokens:  generate FOLDER TEXT [COUNT]
#include <algorithm>
#include <iostream>
#include <memory>

#include "decode_structs.h"
#include "decode_weights.h"
#include "prefill_structs.h"
#include "tokenizer.h"

namespace {

constexpr int chunk = PREFILL_TOKENS_SIZE;
constexpr int positions = DECODE_CACHE_SHAPE_3;

void require(int status, const char* (*message)(int)) {
  if (status != 0) throw std::runtime_error(message(status));
}

void generate(const std::string& folder, const std::string& text, int count) {
  const Tokenizer tokenizer(folder);
  std::vector<int32_t> prompt = tokenizer.encode(text);
  if (prompt.empty()) prompt.push_back(tokenizer.end_of_text());
  if (count < 0 || prompt.size() + size_t(count) > positions) {
    throw std::runtime_error("the text and its continuation must fit in " + std::to_string(positions) + " tokens");
  }

  // Both programs read this one copy.
  void* weights = nullptr;
  require(decode_read_weights((folder + "/decode.weights").c_str(), &weights), decode_message);
  const std::unique_ptr<void, void (*)(void*)> owner(weights, free);
  std::vector<char> workspace(std::max(prefill_workspace_bytes(), decode_workspace_bytes()));
  // It is donated, so each call takes it as an argument and as a result.
  std::vector<float> cache(DECODE_CACHE_SIZE);

  const int last = int(prompt.size()) - 1;
  int32_t token = prompt.back();
  prompt.resize(prompt.size() + chunk);
  for (int start = 0; start < last; start += chunk) {
    require(prefill(cache.data(), &prompt[size_t(start)], start, cache.data(), weights, workspace.data()), prefill_message);
  }
  std::cout << text << std::flush;
  for (int position = last; position < last + count; ++position) {
    require(decode(cache.data(), token, position, &token, cache.data(), weights, workspace.data()), decode_message);
    if (token == tokenizer.end_of_text()) break;
    std::cout << tokenizer.text_of(token) << std::flush;
  }
  std::cout << '\n';
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 3 || argc > 4) throw std::runtime_error("usage: generate FOLDER TEXT [COUNT]");
  generate(argv[1], argv[2], argc > 3 ? std::stoi(argv[3]) : 40);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
