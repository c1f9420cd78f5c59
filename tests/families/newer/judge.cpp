// Runs the newer llama.cpp's library, whose own programs take long to compile.
//   judge logits MODEL OUTPUT ID...   writes the logits after each token, as float32
//   judge flash MODEL OUTPUT ID...    the same, with flash attention
//   judge draft MODEL OUTPUT ID...    the same from the first MTP layer, given made-up states
//   judge embed MODEL OUTPUT ID...    writes the embedding of each token
//   judge tokenize MODEL OUTPUT TEXT  writes the ids, as int32
//   judge quantize MODEL OUTPUT       quantizes to Q4_K_M
#include <cmath>
#include <fstream>
#include <string>
#include <vector>

#include "llama.h"

static int quantize(const char *source, const char *output) {
    auto params = llama_model_quantize_default_params();
    params.ftype = LLAMA_FTYPE_MOSTLY_Q4_K_M;
    params.nthread = 1;
    return llama_model_quantize(source, output, &params);
}

static int write_logits(llama_context *context, int count, const char *output) {
    const auto *vocabulary = llama_model_get_vocab(llama_get_model(context));
    const auto bytes = llama_vocab_n_tokens(vocabulary) * sizeof(float);
    std::ofstream file(output, std::ios::binary);
    for (int i = 0; i < count; i++) {
        file.write(reinterpret_cast<const char *>(llama_get_logits_ith(context, i)), bytes);
    }
    return 0;
}

static int write_embeddings(llama_context *context, int count, const char *output) {
    const auto bytes = llama_model_n_embd_out(llama_get_model(context)) * sizeof(float);
    std::ofstream file(output, std::ios::binary);
    for (int i = 0; i < count; i++) {
        file.write(reinterpret_cast<const char *>(llama_get_embeddings_ith(context, i)), bytes);
    }
    return 0;
}

static int tokenize(const char *source, const char *output, const std::string &text) {
    auto loading = llama_model_default_params();
    loading.vocab_only = true;
    auto *model = llama_model_load_from_file(source, loading);
    if (!model) return 1;
    std::vector<llama_token> ids(text.size() + 2);
    const int count = llama_tokenize(llama_model_get_vocab(model), text.data(), text.size(),
                                     ids.data(), ids.size(), true, true);
    std::ofstream file(output, std::ios::binary);
    file.write(reinterpret_cast<const char *>(ids.data()), count * sizeof(llama_token));
    return 0;
}

static int logits(const char *source, const char *output, const std::vector<llama_token> &ids,
                  const std::string &mode) {
    const bool flash = mode == "flash", embed = mode == "embed";
    auto *model = llama_model_load_from_file(source, llama_model_default_params());
    if (!model) return 1;
    auto params = llama_context_default_params();
    params.n_ctx = 256;
    params.n_threads = params.n_threads_batch = 1;
    params.embeddings = embed;
    params.pooling_type = LLAMA_POOLING_TYPE_NONE;
    params.type_k = params.type_v = GGML_TYPE_F32;
    params.flash_attn_type = flash ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    auto *context = llama_init_from_model(model, params);
    if (!context) return 1;

    auto batch = llama_batch_init(ids.size(), 0, 1);
    for (auto id : ids) {
        const int i = batch.n_tokens++;
        batch.token[i] = id;
        batch.pos[i] = i;
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = 0;
        batch.logits[i] = true;
    }
    if (llama_decode(context, batch)) return 1;
    return (embed ? write_embeddings : write_logits)(context, batch.n_tokens, output);
}

static int draft(const char *source, const char *output, const std::vector<llama_token> &ids) {
    auto loading = llama_model_default_params();
    loading.load_mtp = true;
    auto *model = llama_model_load_from_file(source, loading);
    if (!model) return 1;
    auto params = llama_context_default_params();
    params.ctx_type = LLAMA_CONTEXT_TYPE_MTP;
    params.n_ctx = 256;
    params.n_threads = params.n_threads_batch = 1;
    auto *context = llama_init_from_model(model, params);
    if (!context) return 1;

    const size_t width = llama_model_n_embd_out(model);
    std::vector<float> states(ids.size() * width);
    for (size_t i = 0; i < states.size(); i++) states[i] = std::sin(0.37 * i * i);
    auto *batch = llama_batch_ext_init(context);
    for (auto id : ids) {
        const int i = llama_batch_ext_add_token(batch, 0, id);
        const llama_pos position[] = {i, i, i, i};
        llama_batch_ext_set_pos(batch, i, position);
        llama_batch_ext_set_output_logits(batch, i, true);
        if (!llama_batch_ext_set_embd_state(batch, i, {&states[i * width], 1, width})) return 1;
    }
    if (llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch)) return 1;
    return write_logits(context, ids.size(), output);
}

int main(int count, char **words) {
    if (count < 4) return 2;
    llama_backend_init();
    if (std::string(words[1]) == "quantize") return quantize(words[2], words[3]);
    if (std::string(words[1]) == "tokenize") return tokenize(words[2], words[3], words[4]);
    std::vector<llama_token> ids;
    for (int i = 4; i < count; i++) ids.push_back(std::stoi(words[i]));
    if (std::string(words[1]) == "draft") return draft(words[2], words[3], ids);
    return logits(words[2], words[3], ids, words[1]);
}
