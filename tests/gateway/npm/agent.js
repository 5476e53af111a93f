// Calls until it is refused, then prints what it saw. OPENAI_BASE_URL is the gateway.
import OpenAI from "openai";

let requests = 0;
const client = new OpenAI({ fetch: (...request) => (requests++, fetch(...request)) });
const answers = [];
try {
  let text = "";
  const messages = [{ role: "user", content: "Where is my refund?" }];
  for await (const chunk of await client.chat.completions.create({ model: "gpt-4.1", messages, stream: true })) {
    text += chunk.choices[0].delta.content ?? "";
  }
  answers.push(text);
  for (const input of ["And now?", "And now, please?"]) {
    answers.push((await client.responses.create({ model: "gpt-4.1", input })).output_text);
  }
} catch (error) {
  console.log(JSON.stringify({ answers, requests, code: error.code, message: error.message }));
}
