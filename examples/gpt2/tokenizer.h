// GPT-2's byte-pair encoding, from the tables that export.py writes.
#ifndef GPT2_TOKENIZER_H
#define GPT2_TOKENIZER_H

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <map>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <vector>

class Tokenizer {
 public:
  explicit Tokenizer(const std::string& folder) {
    std::ifstream tokens(folder + "/tokens.txt"), classes(folder + "/classes.txt");
    for (std::string hex; tokens >> hex;) {
      std::string bytes;
      for (size_t i = 0; i < hex.size(); i += 2) bytes += char(std::stoi(hex.substr(i, 2), nullptr, 16));
      numbers_[bytes] = int32_t(texts_.size());
      texts_.push_back(bytes);
    }
    char kind;
    for (uint32_t point; classes >> point >> kind;) classes_[point] = kind;
    if (texts_.empty() || !classes_.count(0)) throw std::runtime_error("cannot read the tokenizer's tables in " + folder);
  }

  const std::string& text_of(int32_t token) const { return texts_.at(size_t(token)); }

  // The last token is <|endoftext|>.
  int32_t end_of_text() const { return int32_t(texts_.size()) - 1; }

  std::vector<int32_t> encode(const std::string& text) const {
    std::vector<int32_t> tokens;
    for (size_t start = 0, end; start < text.size(); start = end) {
      end = end_of_word(text, start);
      for (const std::string& piece : pieces_of(text.substr(start, end - start))) tokens.push_back(numbers_.at(piece));
    }
    return tokens;
  }

 private:
  struct Character {
    char kind;  // Letter, Number, Space or Other.
    size_t end;
  };

  Character character_at(const std::string& text, size_t at) const {
    const uint8_t first = uint8_t(text[at]);
    const int following = first >= 0xF0 ? 3 : first >= 0xE0 ? 2 : first >= 0xC0 ? 1 : 0;
    const size_t end = std::min(at + 1 + size_t(following), text.size());
    uint32_t point = following ? first & (0x3F >> following) : first;
    while (++at < end) point = point << 6 | (uint8_t(text[at]) & 0x3F);
    return {std::prev(classes_.upper_bound(point))->second, end};
  }

  // A word is a contraction, or a run of one class of characters, which takes one blank before it.
  size_t end_of_word(const std::string& text, size_t start) const {
    for (const std::string contraction : {"'s", "'t", "'re", "'ve", "'m", "'ll", "'d"}) {
      if (text.compare(start, contraction.size(), contraction) == 0) return start + contraction.size();
    }
    const bool has_blank = text[start] == ' ' && start + 1 < text.size() && character_at(text, start + 1).kind != 'S';
    size_t last = has_blank ? start + 1 : start;
    auto [kind, end] = character_at(text, last);
    while (end < text.size() && character_at(text, end).kind == kind) {
      last = end;
      end = character_at(text, end).end;
    }
    // Spaces leave their last one to the next word.
    return kind == 'S' && end < text.size() && last > start ? last : end;
  }

  // Tokens are numbered in the order in which they are merged.
  std::vector<std::string> pieces_of(const std::string& word) const {
    std::vector<std::string> pieces;
    for (const char byte : word) pieces.emplace_back(1, byte);
    while (true) {
      size_t best = 0;
      int32_t earliest = INT32_MAX;
      for (size_t i = 1; i < pieces.size(); ++i) {
        const auto merged = numbers_.find(pieces[i - 1] + pieces[i]);
        if (merged == numbers_.end() || merged->second >= earliest) continue;
        best = i;
        earliest = merged->second;
      }
      if (best == 0) return pieces;
      pieces[best - 1] += pieces[best];
      pieces.erase(pieces.begin() + std::ptrdiff_t(best));
    }
  }

  std::vector<std::string> texts_;
  std::unordered_map<std::string, int32_t> numbers_;
  std::map<uint32_t, char> classes_;
};

#endif
